fulmen_add_room(callbacks
  SOURCES adaptive_clipping.cpp checkpoint_name.cpp early_stopping.cpp event_file.cpp
          learning_rate_monitor.cpp model_checkpoint.cpp print_prediction.cpp tensorboard_logger.cpp
  USES trainer)
