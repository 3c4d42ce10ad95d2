fulmen_add_room(callbacks
  SOURCES adaptive_clipping.cpp backbone_finetuning.cpp checkpoint_name.cpp device_stats_monitor.cpp
          early_stopping.cpp ema_weight_averaging.cpp event_file.cpp
          gradient_accumulation_scheduler.cpp gradient_monitor.cpp kept_checkpoints.cpp
          lambda_callback.cpp learning_rate_monitor.cpp model_checkpoint.cpp print_prediction.cpp
          spike_detection.cpp stochastic_weight_averaging.cpp tensorboard_logger.cpp
          throughput_monitor.cpp timer.cpp weight_average.cpp freeze.cpp lora.cpp lora_weights.cpp
          lora_targets.cpp prediction_writer.cpp recompute.cpp tensor_reads.cpp
  USES tables trainer)
target_include_directories(fulmen_callbacks SYSTEM PRIVATE ${FULMEN_JSON_INCLUDES})
