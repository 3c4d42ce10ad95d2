fulmen_add_library(USES tables trainer)
