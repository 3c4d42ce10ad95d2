#include <fulmen/callbacks/adaptive_clipping.h>
#include <fulmen/callbacks/learning_rate_monitor.h>
#include <fulmen/callbacks/print_prediction.h>
#include <fulmen/callbacks/tensorboard_logger.h>
#include <fulmen/cli/fulmen.h>
#include <fulmen/data/idx_data.h>
#include <fulmen/data/tensor_data.h>
#include <fulmen/data/text_data.h>
#include <fulmen/models/gpt.h>
#include <fulmen/models/lstm.h>
#include <fulmen/models/mlp.h>
#include <fulmen/models/resnet.h>
#include <fulmen/plugins/native_amp.h>
#include <fulmen/trainer/csv_logger.h>
#include <fulmen/trainer/model_summary.h>
#include <fulmen/trainer/progress_bar.h>

namespace fulmen {

App::App() {
  add<Mlp>("Mlp", "A multi-layer perceptron");
  add<Gpt>("Gpt", "A language model with GPT-2's architecture");
  add<Lstm>("Lstm", "A recurrent language model");
  add<ResNet>("ResNet", "A residual network for images");

  add<IdxData>("IdxData", "Labelled images from MNIST-style IDX files");
  add<TensorData>("TensorData", "Rows of x and y from safetensors files");
  add<TextData>("TextData", "Text from a file or a folder, with bytes as tokens");

  add<SGD>("SGD", "Stochastic gradient descent, with momentum");
  add<Adam>("Adam", "Adam");
  add<AdamW>("AdamW", "Adam with decoupled weight decay");
  add<RMSprop>("RMSprop", "RMSprop");

  add<StepLR>("StepLR", "Decays at fixed intervals");
  add<MultiStepLR>("MultiStepLR", "Decays at milestones");
  add<ExponentialLR>("ExponentialLR", "Decays at each epoch or step");
  add<LinearLR>("LinearLR", "Moves a factor on the rate in a straight line");
  add<ConstantLR>("ConstantLR", "Starts at a fraction of the rate");
  add<PolynomialLR>("PolynomialLR", "Decays to 0 along a polynomial");
  add<CosineAnnealingLR>("CosineAnnealingLR", "Follows a cosine");
  add<CosineAnnealingWarmRestarts>("CosineAnnealingWarmRestarts", "Follows a cosine, and restarts");
  add<OneCycleLR>("OneCycleLR", "Rises once, then falls far");
  add<WarmupCosineLR>("WarmupCosineLR", "Warms up, then decays along a cosine");
  add<ReduceLROnPlateau>("ReduceLROnPlateau", "Decays when a metric stops improving");

  add<ModelCheckpoint>("ModelCheckpoint", "Keeps the best or the newest checkpoints");
  add<EarlyStopping>("EarlyStopping", "Stops when a metric stops improving");
  add<LearningRateMonitor>("LearningRateMonitor", "Logs each parameter group's learning rate");
  add<UnitwiseClip>("UnitwiseClip", "Clips each unit's gradient relative to its weights");
  add<AutoClip>("AutoClip", "Clips to a percentile of the norms so far");
  add<ZClip>("ZClip", "Clips norms that are statistical outliers");
  add<PrintPrediction>("PrintPrediction", "Prints a sample when the fit ends");
  add<ModelSummary>("ModelSummary", "Lists the model's parts");
  add<ModelSummary>("RichModelSummary", "The same as ModelSummary");
  add<ProgressBar>("ProgressBar", "Shows progress");
  add<ProgressBar>("TQDMProgressBar", "The same as ProgressBar");
  add<ProgressBar>("RichProgressBar", "The same as ProgressBar");

  add<CsvLogger>("CSVLogger", "Writes metrics.csv");
  add<TensorBoardLogger>("TensorBoardLogger",
                         "Writes scalars, histograms and options for TensorBoard");

  add<NativeAmp>("NativeAmp", "Mixed precision");
  add<HalfPrecision>("HalfPrecision", "A model cast to 16 bits");
  add<FullPrecision>("FullPrecision", "Float32 throughout");
}

}  // namespace fulmen
