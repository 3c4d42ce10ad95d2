fulmen_add_library(FOLDERS step USES distributed optim)
add_library(fulmen::amp ALIAS fulmen_plugins)
set_target_properties(fulmen_plugins PROPERTIES EXPORT_NAME amp)
