#include <fmt/format.h>
#include <fulmen/backend/kernels/batch_norm.h>
#include <fulmen/backend/kernels/convolution.h>
#include <fulmen/models/labels.h>
#include <fulmen/models/resnet.h>
#include <fulmen/optim/sgd.h>
#include <fulmen/precision/recompute.h>
#include <torch/nn/init.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>

namespace fulmen {
namespace detail {

// A convolution and its batch norm.
class ConvNorm {
 public:
  struct Shape {
    int64_t in;
    int64_t out;
    int64_t kernel;
    int64_t stride;
  };

  ConvNorm(torch::nn::Module& owner, const std::string& conv_name, const std::string& norm_name,
           const Shape& shape)
      : conv_(owner.register_module(
            conv_name, torch::nn::Conv2d(torch::nn::Conv2dOptions(shape.in, shape.out, shape.kernel)
                                             .stride(shape.stride)
                                             .padding(shape.kernel / 2)
                                             .bias(false)))),
        norm_(owner.register_module(norm_name, torch::nn::BatchNorm2d(shape.out))) {
    torch::nn::init::kaiming_normal_(conv_->weight, 0, torch::kFanOut, torch::kReLU);
    // The layout that oneDNN's convolutions use without a copy; their results follow it.
    conv_->weight.set_data(conv_->weight.detach().to(conv_->weight.options(), false, true,
                                                     at::MemoryFormat::ChannelsLast));
  }

  at::Tensor forward(const at::Tensor& x, bool with_relu, const at::Tensor& shortcut = {}) {
    const int64_t padding = conv_->weight.size(2) / 2;
    const at::Tensor features =
        channels_last_conv2d(x, conv_->weight, {}, conv_->options.stride(), padding)
            .contiguous(at::MemoryFormat::ChannelsLast);
    if (const auto momentum = norm_->options.momentum(); momentum && norm_->is_training()) {
      at::Tensor output = fast_batch_norm(features,
                                          {norm_->weight, norm_->bias, norm_->running_mean,
                                           norm_->running_var, *momentum, norm_->options.eps()},
                                          shortcut, with_relu);
      if (output.defined()) {
        norm_->num_batches_tracked.add_(1);
        return output;
      }
    }
    at::Tensor output = norm_->forward(features);
    if (shortcut.defined()) output.add_(shortcut);
    return with_relu ? output.relu_() : output;
  }

 private:
  torch::nn::Conv2d conv_;
  torch::nn::BatchNorm2d norm_;
};

class ResidualBlock : public torch::nn::Module {
 public:
  ResidualBlock(int64_t in, int64_t width, int64_t stride, bool bottleneck)
      : out_(bottleneck ? 4 * width : width) {
    using Shapes = std::vector<ConvNorm::Shape>;
    for (const auto& shape :
         bottleneck ? Shapes{{in, width, 1, 1}, {width, width, 3, stride}, {width, out_, 1, 1}}
                    : Shapes{{in, width, 3, stride}, {width, out_, 3, 1}}) {
      const std::string number = std::to_string(path_.size() + 1);
      path_.emplace_back(*this, "conv" + number, "bn" + number, shape);
    }
    if (stride != 1 || in != out_) {
      shortcut_.emplace(*register_module("downsample", std::make_shared<torch::nn::Module>()), "0",
                        "1", ConvNorm::Shape{in, out_, 1, stride});
    }
  }

  int64_t out_channels() const { return out_; }

  at::Tensor forward(const at::Tensor& input) {
    at::Tensor x = input;
    for (size_t index = 0; index + 1 < path_.size(); ++index)
      x = path_[index].forward(x, /*with_relu=*/true);
    return path_.back().forward(x, /*with_relu=*/true,
                                shortcut_ ? shortcut_->forward(input, /*with_relu=*/false) : input);
  }

 private:
  int64_t out_;
  std::vector<ConvNorm> path_;
  std::optional<ConvNorm> shortcut_;
};

struct ResidualStage : torch::nn::Module {};

class ResNetLayers {
 public:
  ResNetLayers(torch::nn::Module& owner, const ResNetOptions& options,
               const std::vector<int64_t>& blocks_per_stage)
      : width_(options.width.value_or(blocks_per_stage.size() == 4 ? 64 : 16)),
        pools_(options.stem == "imagenet"),
        stem_(owner, "conv1", "bn1",
              {options.in_channels, width_, pools_ ? 7 : 3, pools_ ? 2 : 1}) {
    int64_t channels = width_;
    for (size_t stage = 0; stage < blocks_per_stage.size(); ++stage) {
      const auto list = owner.register_module(fmt::format("layer{}", stage + 1),
                                              std::make_shared<ResidualStage>());
      for (int64_t index = 0; index < blocks_per_stage[stage]; ++index) {
        const int64_t stride = stage > 0 && index == 0 ? 2 : 1;
        blocks_.push_back(list->register_module(
            std::to_string(index), std::make_shared<ResidualBlock>(channels, width_ << stage,
                                                                   stride, options.depth == 50)));
        channels = blocks_.back()->out_channels();
      }
    }
    classifier_ = owner.register_module("fc", torch::nn::Linear(channels, options.num_classes));
  }

  at::ScalarType dtype() const { return classifier_->weight.scalar_type(); }

  at::Tensor logits(const at::Tensor& images) {
    at::Tensor x = stem_.forward(images, /*with_relu=*/true);
    if (pools_) x = at::max_pool2d(x, 3, 2, 1);
    for (const auto& block : blocks_) x = recompute_if_named(block, x);
    return classifier_->forward(at::adaptive_avg_pool2d(x, {1, 1}).flatten(1));
  }

 private:
  int64_t width_;
  bool pools_;
  ConvNorm stem_;
  std::vector<std::shared_ptr<ResidualBlock>> blocks_;
  torch::nn::Linear classifier_{nullptr};
};

}  // namespace detail

namespace {

detail::Labels labels_of_images(const Batch& batch, int64_t classes) {
  if (batch["y"].numel() != batch.size())
    throw InputError("ResNet takes 'y' as one class label for each image.");
  return {batch, classes, "model.num_classes"};
}

}  // namespace

void ResNetOptions::describe(Schema& schema) {
  schema
      .field("depth", depth, "18, 34 and 50 have ImageNet's four stages; the others CIFAR's three")
      .one_of({"8", "14", "18", "20", "26", "32", "34", "38", "44", "50"});
  schema
      .field("width", width,
             "Channels of the first stage; by default 16 with three stages, 64 with four")
      .min(1);
  schema.field("in_channels", in_channels, "1 for grey images, 3 for colour").min(1);
  schema.field("num_classes", num_classes, "Labels run from 0 to one below this").min(2);
  schema.field("stem", stem, "The first layer keeps the image's size, or divides it by 4")
      .one_of({"small", "imagenet"});
  schema
      .field("label_smoothing", label_smoothing,
             "Share of each training label spread over all classes")
      .min(0)
      .max(1);
  scores.describe(schema);
}

ResNet::ResNet(const Options& options)
    : options_(checked(options, "model")), metrics_(options_.scores) {
  std::vector<int64_t> blocks(3, (options_.depth - 2) / 6);
  if (options_.depth == 18) blocks = {2, 2, 2, 2};
  if (options_.depth == 34 || options_.depth == 50) blocks = {3, 4, 6, 3};
  layers_ = std::make_shared<detail::ResNetLayers>(*this, options_, blocks);
}

void ResNet::check_input_shape(at::IntArrayRef shape) const {
  if (shape.size() != 3) {
    throw InputError("ResNet takes 'x' as images of shape [batch, channel, height, width].");
  }
  if (shape[0] != options_.in_channels) {
    throw OptionError("model.in_channels",
                      fmt::format("is {}, but the images have {} channels. Make them equal.",
                                  options_.in_channels, shape[0]));
  }
}

void ResNet::configure_for_data(const DataInfo& info) {
  metrics_.configure_for_data(info);
  if (!info.input_shape.empty()) check_input_shape(info.input_shape);
  detail::check_class_count(info, options_.num_classes, "model.num_classes");
}

at::Tensor ResNet::forward(const at::Tensor& images) {
  check_input_shape(images.sizes().slice(images.dim() > 0 ? 1 : 0));
  return layers_->logits(images.is_floating_point() ? images : images.to(layers_->dtype()));
}

Loss ResNet::training_step(const Batch& batch, int64_t /*index*/) {
  const at::Tensor logits = forward(batch["x"]);
  Loss loss = labels_of_images(batch, options_.num_classes)
                  .training_loss(*this, logits, /*class_weights=*/{}, options_.label_smoothing);
  metrics_.log(*this, "train", logits, batch["y"]);
  return loss;
}

void ResNet::evaluate(const Batch& batch, const std::string& split) {
  const at::Tensor logits = forward(batch["x"]);
  labels_of_images(batch, options_.num_classes).log_scores(*this, logits, split);
  metrics_.log(*this, split, logits, batch["y"]);
}

void ResNet::validation_step(const Batch& batch, int64_t /*index*/) { evaluate(batch, "val"); }
void ResNet::test_step(const Batch& batch, int64_t /*index*/) { evaluate(batch, "test"); }

Batch ResNet::predict_step(const Batch& batch, int64_t /*index*/) {
  return {{"output", forward(batch["x"]).to(at::kFloat)}};
}

Optimizers ResNet::configure_optimizers() {
  return std::make_unique<SGD>(parameter_groups(),
                               SGDOptions{.lr = 0.1, .momentum = 0.9, .weight_decay = 1e-4});
}

}  // namespace fulmen
