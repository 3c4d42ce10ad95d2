fulmen_add_library(USES backend formats PRIVATE OpenMP::OpenMP_CXX Threads::Threads ZLIB::ZLIB)
