fulmen_add_library(USES device)
