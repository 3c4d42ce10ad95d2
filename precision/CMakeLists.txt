fulmen_add_library(USES formats kernels)
fulmen_has_kernels(fulmen_precision off)
