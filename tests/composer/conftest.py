from support.recipes import recipe_file, speed_run  # noqa: F401
