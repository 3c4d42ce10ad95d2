#include <fulmen/core/text.h>
#include <fulmen/data/text/tokenizer_config.h>
#include <fulmen/data/text/tokenizer_spec.h>

namespace fulmen::detail {
namespace {

// The class that transformers 5 has for each model_type. Those of the last row have classes that
// fulmen lacks.
constexpr std::pair<std::string_view, std::string_view> kClassesOfModels[] = {
    {"Bert",
     "align bark bert blip bros chinese_clip convbert distilbert dpr electra ernie flava git "
     "grounding-dino layoutlm lxmert megatron-bert mm-grounding-dino mobilebert nezha "
     "nomic_bert qdqbert realm retribert squeezebert tvp vilt visual_bert"},
    {"Roberta",
     "bart bridgetower clap data2vec-text florence2 ibert led lilt longformer mega mra mvp "
     "roberta roberta-prelayernorm"},
    {"GPT2",
     "blip-2 codegen dbrx emu3 flex_olmo gpt2 gpt_bigcode gpt_neo gptj instructblip "
     "instructblipvideo jais2 opt phi starcoder2"},
    {"GPTNeoX", "falcon_mamba gpt_neox mamba mamba2 mpt olmo olmo2 olmoe rwkv stablelm xlstm"},
    {"Qwen2",
     "audioflamingo3 colqwen2 internvl lighton_ocr ovis2 qianfan_ocr qwen2 qwen2_5_omni "
     "qwen2_5_vl qwen2_audio qwen2_moe qwen2_vl qwen3 qwen3_moe qwen3_next qwen3_omni_moe "
     "qwen3_vl qwen3_vl_moe"},
    {"Qwen3_5", "qwen3_5 qwen3_5_moe"},
    {"T5", "mt5 musicgen musicgen_melody pix2struct switch_transformers t5 umt5"},
    {"XLMRoberta", "jina_embeddings_v3 kosmos-2 metaclip_2 trocr xlm-roberta xlm-roberta-xl xmod"},
    {"Llama", "idefics idefics2"},
    {"Gemma",
     "gemma gemma2 gemma3 gemma3_text gemma3n gemma3n_text recurrent_gemma shieldgemma2 "
     "t5gemma"},
    {"MPNet", "mpnet"},
    {"Deberta", "deberta"},
    {"PreTrained",
     "arctic chameleon chatlm cohere_asr deepseek_ocr deepseek_ocr2 deepseek_v2 deepseek_v3 "
     "deepseek_v4 deepseek_vl deepseek_vl_hybrid deepseek_vl_v2 fuyu glm glm4 glm4_moe "
     "glm4_moe_lite glm4v glm4v_moe glm_image glmasr got_ocr2 granite granitemoe "
     "granitemoehybrid granitemoeshared h2ovl_chat hyperclovax_vlm internlm2 internvl_chat "
     "jamba janus llava llava_next minicpmv minicpmv4_6 minimax_m2 ministral ministral3 "
     "mistral mistral3 mixtral modernbert molmo molmo2 nemotron nvfp4 olmo3 olmo_hybrid "
     "opencua openvla phi3 phi3_v phimoe pixtral step3_vl step3p5 vipllava voxtral "
     "voxtral_realtime"},
    {"",
     "aimv2 albert aya_vision barthez bartpho bert-generation bert-japanese bertweet big_bird "
     "bigbird_pegasus biogpt blenderbot blenderbot-small byt5 camembert canine clip clipseg "
     "clvp code_llama cohere cohere2 cpm cpmant ctrl data2vec-audio deberta-v2 dia esm "
     "fastspeech2_conformer flaubert fnet fsmt funnel gpt-sw3 gpt_neox_japanese groupvit "
     "herbert hubert lasr_ctc lasr_encoder layoutlmv2 layoutlmv3 layoutxlm luke m2m_100 marian "
     "markuplm mbart mbart50 mgp-str mluke myt5 nllb nllb-moe nougat nystromformer omdet-turbo "
     "oneformer openai-gpt owlv2 owlvit parakeet_ctc parakeet_tdt pegasus pegasus_x perceiver "
     "phobert plbart pp_formulanet prophetnet rag reformer rembert roc_bert roformer sam3 "
     "sam3_video seamless_m4t seamless_m4t_v2 siglip siglip2 speech_to_text speecht5 splinter "
     "tapas udop unispeech unispeech-sat vits wav2vec2 wav2vec2-bert wav2vec2-conformer "
     "wav2vec2_phoneme whisper xclip xglm xlm xlnet yoso"},
};

std::optional<std::string> class_of_model(const std::string& type) {
  for (const auto& [name, types] : kClassesOfModels) {
    if (std::ranges::count(split(types, ' '), type) == 0) continue;
    if (name == "PreTrained") return kPlainTokenizerClass;
    return name.empty() ? "of the model_type " + type : std::string(name) + "Tokenizer";
  }
  return std::nullopt;
}

// Empty if no file tells.
std::string choose_class(const Json& config, const Json& model) {
  const std::string type = content_of(model.value("model_type", Json()));
  const std::optional<std::string> usual = class_of_model(type);
  if (const std::string named = content_of(config.value("tokenizer_class", Json()));
      !named.empty()) {
    // For these models, transformers distrusts the name.
    const bool is_overruled = usual == kPlainTokenizerClass || type == "qwen2";
    return is_overruled && !config.contains("auto_map") ? *usual : named;
  }
  const std::string named = content_of(model.value("tokenizer_class", Json()));
  return named.empty() ? usual.value_or("") : named;
}

// GPT-2's class would add its special token to a vocabulary that has no room for it.
void take_for_gpt2(Json& config, const std::filesystem::path& vocabulary) {
  config["tokenizer_class"] = "GPT2Tokenizer";
  const bool has_token = read_optional_object(vocabulary).contains("<|endoftext|>");
  if (has_token) config["end_of_text_token"] = "<|endoftext|>";
  for (const char* key : {"bos_token", "eos_token", "unk_token"})
    config.emplace(key, has_token ? Json("<|endoftext|>") : Json());
}

}  // namespace

Json read_optional_object(const std::filesystem::path& file) {
  Json object = Json::object();
  if (std::filesystem::exists(file))
    with_json_file(file, [&](const Json& content) { object.update(content); });
  return object;
}

std::string short_class_name(std::string name) {
  for (const std::string_view end : {"Fast", "Tokenizer"}) {
    if (name.ends_with(end)) name.resize(name.size() - end.size());
  }
  return name;
}

Json read_tokenizer_config(const std::filesystem::path& folder) {
  Json config = read_optional_object(folder / "tokenizer_config.json");
  const std::string name = choose_class(config, read_optional_object(folder / "config.json"));
  if (!name.empty()) {
    config["tokenizer_class"] = name;
  } else if (std::filesystem::exists(folder / "tokenizer.json")) {
    config["tokenizer_class"] = kPlainTokenizerClass;
  } else if (std::filesystem::exists(folder / "vocab.json")) {
    take_for_gpt2(config, folder / "vocab.json");
  } else {
    config["tokenizer_class"] = "BertTokenizer";
  }
  return config;
}

}  // namespace fulmen::detail
