// The runtime compiler, libacl_rtc. It hands the source to the script `compile`, which sits beside the library.
#include <dlfcn.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <fstream>
#include <regex>
#include <sstream>

#include "virtual.h"

using namespace npu;

namespace {

constexpr aclError INVALID_OPTION = 176002, COMPILATION = 176003, FAILURE = 576000;

struct Program {
  std::string source, binary, log;
};

std::atomic<int> compiling;

std::string take(const std::string& path) {
  std::ostringstream content;
  content << std::ifstream(path).rdbuf();
  unlink(path.c_str());
  return content.str();
}

bool compile(Program& program, const std::string& options) {
  Dl_info self;
  dladdr(&compiling, &self);
  std::string folder = std::string(self.dli_fname, strrchr(self.dli_fname, '/'));
  std::string script = folder + "/compile", stem = folder + "/kernel" + std::to_string(getpid());
  std::string source = program.source;
  if (setting("compiler") == "crashes") abort();
  if (setting("compiler") == "hangs") pause();
  if (setting("compiler") == "has the light header")
    source = std::regex_replace(source, std::regex("kernel_basic_intf"), "kernel_operator");
  if (std::string pattern = setting("miscompile"); !pattern.empty())
    source = std::regex_replace(source, std::regex(pattern), setting("miscompile_as"));
  std::smatch kernel;
  std::regex_search(source, kernel, std::regex(R"(__global__[^;{]*? void (\w+)\()"));
  std::ofstream(stem + ".cpp") << source << "\nNPUFUSE_SIM_ENTRY(" << kernel[1] << ")\n"
                               << "char exported_" << kernel[1] << ";\n"  // The simulator hides the kernel itself.
                               << "char builtWith[] = \"" << options << "\";\n"
                               << "bool isMixed = " << (kernel.str().find("__mix__") != std::string::npos) << ";\n";
  char* arguments[] = {script.data(), stem.data(), nullptr};
  pid_t child;
  int status = 1;
  if (!posix_spawn(&child, script.c_str(), nullptr, nullptr, arguments, environ)) waitpid(child, &status, 0);
  take(stem + ".cpp");
  program.binary = take(stem + ".so");
  program.log = take(stem + ".log");
  return status == 0;
}

}  // namespace

extern "C" {

aclError aclrtcCreateProg(Program** program, const char* source, const char*, int, const char**, const char**) {
  TRY(enter(__func__));
  *program = new Program{source};
  return ACL_SUCCESS;
}

aclError aclrtcCompileProg(Program* program, int count, const char** options) {
  TRY(enter(__func__));
  if (count < 1 || strcmp(options[0], "--npu-arch=dav-2201")) return INVALID_OPTION;
  std::string words;
  for (int index = 0; index < count; ++index) words += std::string(options[index]) + " ";
  // The vendor does not promise that the compiler is thread safe.
  aclError result = compiling++ ? FAILURE : compile(*program, words) ? ACL_SUCCESS : COMPILATION;
  --compiling;
  return result;
}

aclError aclrtcGetBinDataSize(Program* program, size_t* bytes) {
  *bytes = program->binary.size();
  return enter(__func__);
}

aclError aclrtcGetBinData(Program* program, char* binary) {
  program->binary.copy(binary, std::string::npos);
  return enter(__func__);
}

aclError aclrtcGetCompileLogSize(Program* program, size_t* bytes) {
  *bytes = program->log.size() + 1;
  return enter(__func__);
}

aclError aclrtcGetCompileLog(Program* program, char* log) {
  strcpy(log, program->log.c_str());
  return enter(__func__);
}

aclError aclrtcDestroyProg(Program** program) {
  delete *program;
  return enter(__func__);
}
}
