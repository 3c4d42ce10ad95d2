fulmen_add_library(USES core PRIVATE ICU::uc ZLIB::ZLIB)
