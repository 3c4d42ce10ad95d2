fulmen_add_library(USES kernels)
fulmen_has_kernels(fulmen_precision off)
