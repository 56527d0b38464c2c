def test_plans_can_read_the_sizes_without_the_dsl(python):
    python.code("""
        import sys
        import native_cutedsl.primitives.sizes
        assert "cutlass" not in sys.modules
    """)
