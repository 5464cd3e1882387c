// The library that interpreter.py loads. A function that can fail returns the fault, or null.

#include "parser.h"
#include "scheduler.h"

namespace {

// In the default floating-point environment, whatever the caller has set.
template <typename F>
const char* fault_of(F action) {
  static std::string message;
  message.clear();
  std::fenv_t callers;
  std::fegetenv(&callers);
  std::fesetenv(FE_DFL_ENV);
  try {
    action();
  } catch (const ptx::Fault& fault) {
    message = fault.message;
  }
  std::fesetenv(&callers);
  return message.empty() ? nullptr : message.c_str();
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* ptx_load(const char* text, ptx::Program** loaded) {
  ptx::Program& program = *(*loaded = new ptx::Program);
  for (const char* at = text; *at; at += *at == '\n') {
    at += std::strspn(at, " \t");
    at += program.lines.emplace_back(at, std::strcspn(at, "\n")).size();
  }
  return fault_of([&] { ptx::Parser(text, program).parse(); });
}

void ptx_free(ptx::Program* program) { delete program; }

const char* ptx_launch(const ptx::Program* program, const ptx::Shape* shape,
                       const ptx::u8* parameters, int bytes, const ptx::Allocation* allocations,
                       int count) {
  return fault_of([&] {
    ptx::Launch(*program, *shape, {parameters, parameters + bytes},
                {allocations, allocations + count})
        .run();
  });
}
}
#pragma GCC visibility pop
