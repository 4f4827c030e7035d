"""Teachers that are not torch modules, the cache of any teacher's outputs, and the check against labels."""
