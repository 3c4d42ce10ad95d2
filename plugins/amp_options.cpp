#include <fulmen/plugins/amp_options.h>

namespace fulmen {

void AmpOptions::describe(Schema& schema) {
  schema.field("enabled", enabled, "False trains in float32, whatever the precision says");
  schema.field("dtype", dtype, "The 16-bit type; by default the precision's")
      .one_of({"float16", "bfloat16"});
  schema.field("loss_scale", loss_scale, "'dynamic' or a fixed number; by default the precision's");
  schema.field("init_scale", init_scale, "The first dynamic scale").above(0);
  schema.field("growth_factor", growth_factor, "Multiplies the scale after clean steps").above(1);
  schema.field("backoff_factor", backoff_factor, "Multiplies the scale after an overflow")
      .above(0)
      .below(1);
  schema.field("growth_interval", growth_interval, "Clean steps in a row before the scale grows")
      .min(1);
  schema.field("hysteresis", hysteresis, "Overflows since the last growth before the scale shrinks")
      .min(1);
  schema.field("min_scale", min_scale, "The scale's floor").above(0);
  schema.field("max_scale", max_scale, "The scale's ceiling").above(0);
  schema
      .field("max_consecutive_skips", max_consecutive_skips,
             "This many skipped steps in a row end the run")
      .min(1);
  schema.field("keep_batchnorm_fp32", keep_batchnorm_fp32,
               "Leave batch norm out when the model is cast to 16 bits");
  schema.field("master_weights", master_weights, "Step float32 copies of 16-bit weights");
  schema.field(
      "stochastic_rounding", stochastic_rounding,
      "Round updates of bfloat16 weights at random, so that small ones count; on by default");
  schema.field("keep_fp32", keep_fp32,
               "Layers and tensors that compute in float32, such as lm_head or *.router");
  schema.field("cure_overflows", cure_overflows,
               "Compute a layer in float32 once its forward pass overflows float16");
  schema
      .field("autocast_rules", autocast_rules,
             "Which operations autocast casts; cuda has a CPU cast those that a GPU would")
      .one_of({"native", "cuda"});
  schema.field("fp8_exclude", fp8_exclude,
               "Layers that fp8-mixed leaves in bfloat16, such as lm_head or *.router");
}

}  // namespace fulmen
