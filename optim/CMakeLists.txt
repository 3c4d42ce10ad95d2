fulmen_add_room(optim
  SOURCES adam.cpp any_optimizer.cpp archive_state.cpp lr_scheduler.cpp optimizer.cpp
          optimizer_state.cpp optimizer_step.cpp plateau.cpp rmsprop.cpp schedules.cpp
          schedules_cyclic.cpp sgd.cpp
  USES precision)
fulmen_has_kernels(fulmen_optim off)
