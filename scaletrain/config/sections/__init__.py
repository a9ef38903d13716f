"""What every section of the config is made from, and the sections that have files of their own."""
