"""A scenario is a function of the bench and its section of the report. `index` lists them all."""
