fulmen_add_library(USES formats)
