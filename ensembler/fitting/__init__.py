"""`fit`: chooses a recipe for raw images or a table, which the pipeline then runs."""
