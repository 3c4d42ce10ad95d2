fulmen_add_room(optim
  SOURCES adam.cpp any_optimizer.cpp archive_state.cpp optimizer_state.cpp lr_scheduler.cpp optimizer.cpp rmsprop.cpp schedules.cpp schedules_cyclic.cpp
          plateau.cpp sgd.cpp
  USES precision)
