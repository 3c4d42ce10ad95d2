fulmen_add_room(trainer
  SOURCES batch_training.cpp checkpoint.cpp checkpoint_search.cpp csv_logger.cpp evaluation.cpp
          fit_loop.cpp fit_plan.cpp loop_metrics.cpp metrics.cpp model_summary.cpp module.cpp
          module_flags.cpp optimization.cpp progress_bar.cpp run.cpp run_output.cpp run_state.cpp
          settings.cpp trainer.cpp trainer_options.cpp weights.cpp
  USES data optim plugins
  PRIVATE ZLIB::ZLIB)
