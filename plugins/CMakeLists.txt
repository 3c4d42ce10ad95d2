fulmen_add_room(plugins
  SOURCES accumulator.cpp amp_options.cpp backward_guard.cpp claim.cpp float8_precision.cpp
          linearity_check.cpp managed_model.cpp native_amp.cpp order_guard.cpp precision_plugin.cpp
          precision_policy.cpp precisions.cpp scaled_pass.cpp scaling.cpp sharding.cpp
          skip_limit.cpp step.cpp strategy_connector.cpp sum_check.cpp trained_parameters.cpp
          true_gradient_hooks.cpp update.cpp
  USES device distributed optim precision)
add_library(fulmen::amp ALIAS fulmen_plugins)
set_target_properties(fulmen_plugins PROPERTIES EXPORT_NAME amp)
