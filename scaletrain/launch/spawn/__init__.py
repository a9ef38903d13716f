"""Runs work on ranks that are fresh interpreters, for `st.train(nproc=N)`. The caller may be a notebook."""
