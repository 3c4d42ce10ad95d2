fulmen_add_library(USES core PRIVATE ZLIB::ZLIB)
