#include <fulmen/callbacks/adaptive_clipping.h>
#include <fulmen/callbacks/backbone_finetuning.h>
#include <fulmen/callbacks/device_stats_monitor.h>
#include <fulmen/callbacks/ema_weight_averaging.h>
#include <fulmen/callbacks/freeze.h>
#include <fulmen/callbacks/gradient_accumulation_scheduler.h>
#include <fulmen/callbacks/gradient_monitor.h>
#include <fulmen/callbacks/lambda_callback.h>
#include <fulmen/callbacks/learning_rate_monitor.h>
#include <fulmen/callbacks/lora.h>
#include <fulmen/callbacks/prediction_writer.h>
#include <fulmen/callbacks/print_prediction.h>
#include <fulmen/callbacks/recompute.h>
#include <fulmen/callbacks/spike_detection.h>
#include <fulmen/callbacks/stochastic_weight_averaging.h>
#include <fulmen/callbacks/tensorboard_logger.h>
#include <fulmen/callbacks/throughput_monitor.h>
#include <fulmen/callbacks/timer.h>
#include <fulmen/cli/fulmen.h>
#include <fulmen/data/idx_data.h>
#include <fulmen/data/images/image_folder_data.h>
#include <fulmen/data/tables/chat_data.h>
#include <fulmen/data/tables/prompt_answer_data.h>
#include <fulmen/data/tables/table_data.h>
#include <fulmen/data/tables/text_classification_data.h>
#include <fulmen/data/tensor_data.h>
#include <fulmen/data/text/text_data.h>
#include <fulmen/models/exported/exported.h>
#include <fulmen/models/gpt.h>
#include <fulmen/models/lstm.h>
#include <fulmen/models/mlp.h>
#include <fulmen/models/resnet.h>
#include <fulmen/optim/adagrad.h>
#include <fulmen/optim/adam_8bit.h>
#include <fulmen/optim/muon.h>
#include <fulmen/plugins/float8_precision.h>
#include <fulmen/trainer/csv_logger.h>
#include <fulmen/trainer/model_summary.h>
#include <fulmen/trainer/progress_bar.h>
#include <fulmen/trainer/table_schedule.h>

namespace fulmen {

App::App() {
  add<Mlp>("Mlp", "A multi-layer perceptron");
  add<Gpt>("Gpt", "A language model with GPT-2's architecture, new or pretrained");
  add<Lstm>("Lstm", "A recurrent language model");
  add<ResNet>("ResNet", "A residual network for images");
  add<Exported>("Exported", "Any PyTorch model, from a .pt2 file of torch.export");

  add<TableData>("TableData", "The rows of a CSV, TSV, Parquet or JSON Lines file");
  add<ImageFolderData>("ImageFolderData", "Pictures in a folder for each class");
  add<TextClassificationData>("TextClassificationData", "Labelled texts, as padded tokens");
  add<ChatData>("ChatData", "Chats, with the loss on the assistant's turns");
  add<PromptAnswerData>("PromptAnswerData", "Prompts and answers, with the loss on the answers");
  add<IdxData>("IdxData", "Labelled images from MNIST-style IDX files");
  add<TensorData>("TensorData", "Rows of named tensors from safetensors files");
  add<TextData>("TextData", "Text from a file or a folder, as bytes or a tokenizer's tokens");

  add<SGD>("SGD", "Stochastic gradient descent, with momentum");
  add<Adam>("Adam", "Adam");
  add<AdamW>("AdamW", "Adam with decoupled weight decay");
  add<AdamW8bit>("AdamW8bit", "AdamW with its state in 8 bits");
  add<RMSprop>("RMSprop", "RMSprop");
  add<Adagrad>("Adagrad", "Adagrad");
  add<Muon>("Muon", "Orthogonalized momentum for matrices, and AdamW for the rest");

  add<StepLR>("StepLR", "Decays at fixed intervals");
  add<MultiStepLR>("MultiStepLR", "Decays at milestones");
  add<ExponentialLR>("ExponentialLR", "Decays at each epoch or step");
  add<LinearLR>("LinearLR", "Moves a factor on the rate in a straight line");
  add<ConstantLR>("ConstantLR", "Starts at a fraction of the rate");
  add<PolynomialLR>("PolynomialLR", "Decays to 0 along a polynomial");
  add<CosineAnnealingLR>("CosineAnnealingLR", "Follows a cosine");
  add<CosineAnnealingWarmRestarts>("CosineAnnealingWarmRestarts", "Follows a cosine, and restarts");
  add<OneCycleLR>("OneCycleLR", "Rises once, then falls far");
  add<CyclicLR>("CyclicLR", "Rises and falls, again and again");
  add<TableLR>("TableLR", "Follows a table, such as an export writes of any schedule");
  add<WarmupCosineLR>("WarmupCosineLR", "Warms up, then decays along a cosine");
  add<ReduceLROnPlateau>("ReduceLROnPlateau", "Decays when a metric stops improving");

  add<ModelCheckpoint>("ModelCheckpoint", "Keeps the best or the newest checkpoints");
  add<EarlyStopping>("EarlyStopping", "Stops when a metric stops improving");
  add<LearningRateMonitor>("LearningRateMonitor", "Logs each parameter group's learning rate");
  add<GradientMonitor>("GradientMonitor", "Logs each layer's gradient against float16's range");
  add<ThroughputMonitor>("ThroughputMonitor", "Logs batches, samples and tokens per second");
  add<DeviceStatsMonitor>("DeviceStatsMonitor", "Logs the CPU's load, and the memory in use");
  add<EMAWeightAveraging>("EMAWeightAveraging", "Keeps a moving average of the weights");
  add<StochasticWeightAveraging>("StochasticWeightAveraging", "Averages the last epochs' weights");
  add<GradientAccumulationScheduler>("GradientAccumulationScheduler",
                                     "Changes the batches in a window by epoch");
  add<BackboneFinetuning>("BackboneFinetuning",
                          "Freezes a backbone, then trains it at a rising rate");
  add<Freeze>("Freeze", "Freezes parameters by name");
  add<Lora>("Lora", "Trains low-rank adapters beside frozen linear layers");
  add<Recompute>("Recompute", "Saves memory by computing activations again in the backward pass");
  add<SpikeDetection>("SpikeDetection", "Ends the run at a spike in the loss");
  add<Timer>("Timer", "Stops after a length of time");
  add<LambdaCallback>("LambdaCallback", "Calls functions, which only C++ can give it");
  add<UnitwiseClip>("UnitwiseClip", "Clips each unit's gradient relative to its weights");
  add<AutoClip>("AutoClip", "Clips to a percentile of the norms so far");
  add<ZClip>("ZClip", "Clips norms that are statistical outliers");
  add<PrintPrediction>("PrintPrediction",
                       "Prints a few answers after each validation, or a sample when the fit ends");
  add<PredictionWriter>("PredictionWriter", "Writes predictions as CSV or Parquet");
  add<ModelSummary>("ModelSummary", "Lists the model's parts");
  add<ModelSummary>("RichModelSummary", "The same as ModelSummary");
  add<ProgressBar>("ProgressBar", "Shows progress");
  add<ProgressBar>("TQDMProgressBar", "The same as ProgressBar");
  add<ProgressBar>("RichProgressBar", "The same as ProgressBar");

  add<CSVLogger>("CSVLogger", "Writes metrics.csv");
  add<TensorBoardLogger>("TensorBoardLogger",
                         "Writes scalars, histograms and options for TensorBoard");

  add<NativeAmp>("NativeAmp", "Mixed precision");
  add<Float8Precision>("Float8Precision", "Mixed precision with linear layers in fp8");
  add<HalfPrecision>("HalfPrecision", "A model cast to 16 bits");
  add<FullPrecision>("FullPrecision", "Float32 throughout");
}

}  // namespace fulmen
