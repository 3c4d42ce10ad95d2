add_executable(fulmen_bench precision_cost.cpp)
target_link_libraries(fulmen_bench PRIVATE fulmen::fulmen ${FULMEN_FMT})
fulmen_enable_warnings(fulmen_bench)
