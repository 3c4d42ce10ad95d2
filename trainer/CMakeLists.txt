fulmen_add_library(FOLDERS checkpoint hooks logging loops readers
  USES data metrics plugins PRIVATE ZLIB::ZLIB)
