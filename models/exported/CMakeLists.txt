fulmen_add_library(USES trainer)
