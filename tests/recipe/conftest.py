from support.alone import run_step  # noqa: F401
from support.chats import marked  # noqa: F401
from support.recipes import chat_folder, folder_with_code, pretrained_folder, recipe_file, run, speed_run  # noqa: F401
