fulmen_add_room(plugins
  SOURCES amp_options.cpp native_amp.cpp precision_plugin.cpp precisions.cpp stepper.cpp
          trained_parameters.cpp window.cpp
  USES precision)
add_library(fulmen::amp ALIAS fulmen_plugins)
