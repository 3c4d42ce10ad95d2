fulmen_add_library(USES backend PRIVATE ${CMAKE_DL_LIBS})
fulmen_has_kernels(fulmen_kernels fast)
