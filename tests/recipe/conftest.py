from support.recipes import folder_with_code, pretrained_folder, recipe_file, speed_run  # noqa: F401
