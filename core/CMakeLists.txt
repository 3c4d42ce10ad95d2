fulmen_add_library(PRIVATE ICU::uc)
