fulmen_add_library(USES formats PRIVATE yaml-cpp::yaml-cpp)
