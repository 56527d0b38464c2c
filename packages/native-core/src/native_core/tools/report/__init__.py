"""Where a program's GPU time goes, which of its calls we took, and what that saved."""
