fulmen_add_room(plugins
  SOURCES amp_options.cpp claim.cpp native_amp.cpp optimizer_slot.cpp precision_plugin.cpp
          precision_policy.cpp precisions.cpp stepper.cpp stepper_ranks.cpp stepper_setup.cpp trained_parameters.cpp
          window.cpp
  USES device distributed optim precision)
add_library(fulmen::amp ALIAS fulmen_plugins)
set_target_properties(fulmen_plugins PROPERTIES EXPORT_NAME amp)
