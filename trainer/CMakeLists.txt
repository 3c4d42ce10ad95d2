fulmen_add_room(trainer
  SOURCES batch_training.cpp checkpoint.cpp csv_logger.cpp evaluation.cpp fit_loop.cpp fit_plan.cpp loop_metrics.cpp metrics.cpp
          model_summary.cpp module.cpp optimization.cpp progress_bar.cpp run.cpp run_output.cpp
          trainer.cpp trainer_options.cpp
  USES data optim plugins)
