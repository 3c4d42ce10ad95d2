#include <ATen/ops/from_blob.h>
#include <fulmen/core/error.h>
#include <fulmen/data/images/decoder.h>

#include <webp/demux.h>

namespace fulmen::detail {
namespace {

class WebpDecoder final : public Decoder {
 public:
  explicit WebpDecoder(std::string_view bytes)
      : data_{reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()} {
    const std::unique_ptr<WebPDemuxer, decltype(&WebPDemuxDelete)> file(WebPDemux(&data_),
                                                                        WebPDemuxDelete);
    if (!file) throw InputError("it is no whole WebP file");
    width = WebPDemuxGetI(file.get(), WEBP_FF_CANVAS_WIDTH);
    height = WebPDemuxGetI(file.get(), WEBP_FF_CANVAS_HEIGHT);
    const auto chunk_named = [&](const char* name) {
      WebPChunkIterator found;
      if (WebPDemuxGetChunk(file.get(), name, 1, &found) == 0) return std::string();
      return std::string(reinterpret_cast<const char*>(found.chunk.bytes), found.chunk.size);
    };
    metadata_ = {chunk_named("EXIF"), chunk_named("XMP ")};
  }

  // The decoder for animations takes still pictures too. Of an animation, this is the first frame.
  at::Tensor decode(const Box& part) override {
    const std::unique_ptr<WebPAnimDecoder, decltype(&WebPAnimDecoderDelete)> frames(
        WebPAnimDecoderNew(&data_, nullptr), WebPAnimDecoderDelete);
    uint8_t* pixels = nullptr;
    int time = 0;
    if (!frames || WebPAnimDecoderGetNext(frames.get(), &pixels, &time) == 0)
      throw InputError("its WebP data is damaged");
    return part_of(at::from_blob(pixels, {height, width, 4}, at::kByte), part).clone();
  }

 private:
  Metadata metadata() const override { return metadata_; }

  WebPData data_;
  Metadata metadata_;
};

}  // namespace

std::unique_ptr<Decoder> open_webp(std::string_view bytes) {
  return std::make_unique<WebpDecoder>(bytes);
}

}  // namespace fulmen::detail
