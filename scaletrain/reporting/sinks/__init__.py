"""One sink for each experiment tracker. Each goes on with the same run after a resume."""
