fulmen_add_library(FOLDERS step USES distributed optim)
