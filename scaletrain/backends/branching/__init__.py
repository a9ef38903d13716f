"""Lets the ranks take different paths through sharded models, as `st.Model(branching=True)` asks."""
