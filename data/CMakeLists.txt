fulmen_add_library(USES device formats PRIVATE OpenMP::OpenMP_CXX Threads::Threads ZLIB::ZLIB)
