#include <ATen/Parallel.h>
#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/error.h>
#include <fulmen/core/mapped_file.h>
#include <fulmen/core/progress_note.h>
#include <fulmen/core/text.h>
#include <fulmen/data/images/image_files.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <set>

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

// Decoding a larger folder would take a noticeable part of an epoch.
constexpr uintmax_t kMostBytesDecodedFirst = uintmax_t{16} << 20U;
// Also those of formats that cannot be read, so that such a picture is refused and not overlooked.
constexpr std::string_view kPictureEndings[] = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".arw", ".avif", ".bmp",  ".cr2", ".cr3",
    ".dcm", ".dds",  ".dib", ".dng",  ".exr", ".gif",  ".hdr", ".heic", ".heif", ".hif", ".j2k",
    ".jp2", ".jxl",  ".nef", ".orf",  ".pam", ".pbm",  ".pcx", ".pfm",  ".pgm",  ".pnm", ".ppm",
    ".psd", ".qoi",  ".raf", ".rw2",  ".svg", ".tga",  ".tif", ".tiff"};
// Copies and unfinished downloads.
constexpr std::string_view kLeftoverEndings[] = {".bak",  ".crdownload", ".old",
                                                 ".orig", ".part",       ".tmp"};

bool starts_as_picture(const fs::path& file) {
  using namespace std::string_view_literals;
  constexpr std::pair<size_t, std::string_view> kSignatures[] = {
      {0, "\xFF\xD8\xFF"}, {0, "\x89PNG"}, {8, "WEBP"},     {0, "GIF87a"},   {0, "GIF89a"},
      {0, "II*\0"sv},      {0, "MM\0*"sv}, {4, "ftypavif"}, {4, "ftypheic"}, {4, "ftypmif1"}};
  std::string start(12, ' ');
  std::ifstream(file, std::ios::binary).read(start.data(), std::ssize(start));
  const auto has = [&](const std::pair<size_t, std::string_view>& signature) {
    return start.substr(signature.first).starts_with(signature.second);
  };
  return std::ranges::any_of(kSignatures, has) || (has({0, "BM"}) && has({6, "\0\0\0\0"sv}));
}

// A download often has no ending, or a strange one.
bool is_picture(const fs::directory_entry& entry) {
  const std::string ending = lowercase(entry.path().extension().string());
  if (std::ranges::count(kPictureEndings, ending) > 0) return true;
  std::error_code broken_link;
  return !ending.ends_with('~') && std::ranges::count(kLeftoverEndings, ending) == 0 &&
         entry.is_regular_file(broken_link) && starts_as_picture(entry.path());
}

struct Listing {
  /// `above` has the folders that lead here, so that a link back to one is not followed.
  void add_folder(const fs::path& folder, const fs::path& from_root, std::set<fs::path> above) {
    if (!above.insert(fs::canonical(folder)).second) return;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
      const std::string name = entry.path().filename();
      if (name.starts_with('.') || name == "__MACOSX" || name == "@eaDir") continue;
      std::error_code broken_link;
      if (entry.is_directory(broken_link)) {
        add_folder(entry.path(), from_root / name, above);
      } else if (is_picture(entry)) {
        pictures.push_back(from_root / name);
        if (bytes <= kMostBytesDecodedFirst && entry.is_regular_file(broken_link))
          bytes += entry.file_size();
      }
    }
  }

  std::vector<std::string> pictures;
  uintmax_t bytes = 0;
};

}  // namespace

ImageFiles::ImageFiles(const fs::path& path, const ImageChecks& checks)
    : folder(fs::is_directory(path) ? path : path.parent_path()), checks_(checks) {
  Listing listing;
  try {
    folder == path ? listing.add_folder(path, {}, {}) : listing.pictures.push_back(path.filename());
  } catch (const fs::filesystem_error& error) {
    throw InputError(fmt::format("{}: cannot read this folder: {}. Check its permissions.",
                                 error.path1().string(), error.code().message()));
  }
  names = std::move(listing.pictures);
  // Folder by folder, as torchvision lists them.
  std::ranges::sort(names, [](std::string_view a, std::string_view b) {
    const auto rank = [](char byte) { return byte == '/' ? 0 : static_cast<unsigned char>(byte); };
    return std::ranges::lexicographical_compare(a, b, {}, rank, rank);
  });
  check_all(/*decodes=*/checks.skips_damaged || listing.bytes <= kMostBytesDecodedFirst);
  if (names.empty()) {
    throw InputError(fmt::format("{}: holds no JPEG, PNG or WebP picture. Name a folder of them.",
                                 path.string()));
  }
}

std::string ImageFiles::problem_with(size_t index, const std::function<void(Decoder&)>& use) const {
  const fs::path path = folder / names[index];
  try {
    std::error_code unreadable;
    // Reading a pipe would never end.
    if (!fs::is_regular_file(path, unreadable)) throw InputError("it is no file, or a broken link");
    const MappedFile file(path);
    const std::unique_ptr<Decoder> picture = Decoder::open(file.bytes());
    if (picture->width * picture->height > checks_.max_pixels) {
      return fmt::format(
          "{}: has {} x {} pixels, and data.max_pixels is {}. Raise that, or shrink the picture",
          path.string(), picture->width, picture->height, checks_.max_pixels);
    }
    use(*picture);
    return "";
  } catch (const InputError& error) {
    return fmt::format("{}: the picture cannot be read: {}. Convert, replace or remove it",
                       path.string(), error.what());
  }
}

void ImageFiles::open(size_t index, const std::function<void(Decoder&)>& use) const {
  if (const std::string problem = problem_with(index, use); !problem.empty())
    throw InputError(problem + ", or set data.skip_damaged to true.");
}

void ImageFiles::check_all(bool decodes) {
  const auto check = [&](Decoder& picture) {
    if (decodes || !picture.ends_properly) picture.verify();
    if (!picture.damage.empty()) throw InputError(picture.damage);
  };
  ProgressNote progress("Checking the pictures in " + folder.string(), names.size());
  std::vector<std::string> problems(names.size());
  std::atomic<size_t> next = 0;
  at::parallel_for(0, at::get_num_threads(), 1, [&](int64_t /*begin*/, int64_t /*end*/) {
    for (size_t index = next++; index < names.size(); index = next++) {
      problems[index] = problem_with(index, check);
      progress.advance(1);
    }
  });
  constexpr size_t kMostNamed = 20;
  std::vector<std::string> whole;
  std::string report;
  for (size_t index = 0; index < names.size(); ++index) {
    if (problems[index].empty()) {
      whole.push_back(std::move(names[index]));
    } else if (index - whole.size() < kMostNamed) {
      report += problems[index] + ".\n";
    }
  }
  const size_t bad = names.size() - whole.size();
  names = std::move(whole);
  if (bad == 0) return;
  if (!checks_.skips_damaged) {
    throw InputError(fmt::format(
        "{}To leave out the {} such picture(s), set data.skip_damaged to true.", report, bad));
  }
  warn(printable(fmt::format("{}{} such picture(s) are left out.", report, bad)));
}

}  // namespace fulmen::detail
