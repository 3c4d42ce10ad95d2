fulmen_add_library(USES core PRIVATE yaml-cpp::yaml-cpp)
