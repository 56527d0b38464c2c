"""The one home of torch's private names. No other module, in any package, spells one.

`probe` lists them. On a torch that lacks one, native-ops stays off and says why.
"""
