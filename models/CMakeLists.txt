fulmen_add_library(USES text trainer)
