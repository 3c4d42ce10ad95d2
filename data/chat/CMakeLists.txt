fulmen_add_library(USES formats PRIVATE ICU::uc)
