fulmen_add_room(trainer
  SOURCES batch_training.cpp checkpoint.cpp checkpoint_loader.cpp checkpoint_search.cpp
          csv_logger.cpp devices.cpp
          evaluation.cpp fit_loop.cpp fit_plan.cpp fit_resume.cpp loop_metrics.cpp metric_store.cpp metrics.cpp
          model_summary.cpp module.cpp module_flags.cpp module_on_device.cpp optimization.cpp
          pending_logs.cpp placement.cpp prediction.cpp progress_bar.cpp rank_state.cpp relocation.cpp run.cpp
          run_controls.cpp run_logging.cpp run_output.cpp run_ranks.cpp run_state.cpp run_step.cpp
          settings.cpp state_difference.cpp trainer.cpp trainer_options.cpp
          unused_options.cpp weights.cpp
  USES data optim plugins
  PRIVATE ZLIB::ZLIB)
