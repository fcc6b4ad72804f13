// Runs the text of a kernel, one thread after another, as NVIDIA's "PTX ISA" defines it. It knows few instructions, and
// refuses a module with any other.
#include <stdlib.h>
#include <string.h>

#include "standin.h"

enum { MOST_NAMES = 64, MOST_INSTRUCTIONS = 64, MOST_OPERANDS = 4, MOST_STEPS = 1 << 20 };

#define OPCODES(X)                                                                                                    \
  X(PARAM, "ld.param.u64") X(MOV32, "mov.u32") X(MOV64, "mov.u64") X(WIDEN, "cvt.u64.u32") X(MAD32, "mad.lo.u32")     \
  X(MAD64, "mad.lo.u64") X(SHR32, "shr.u32") X(AND32, "and.b32") X(MULWIDE, "mul.wide.u32") X(ADD64, "add.u64")       \
  X(AT_LEAST, "setp.ge.u64") X(LOAD, "ld.global.u64") X(LOAD2, "ld.global.v2.u64") X(STORE2, "st.global.v2.u64")      \
  X(BRANCH, "bra") X(RETURN, "ret") X(TRAP, "trap")
#define AS_CODE(code, text) code,
#define AS_TEXT(code, text) text,
enum { OPCODES(AS_CODE) OPCODE_COUNT };
static const char *const opcodes[] = {OPCODES(AS_TEXT)};

// A register, a parameter or a label, if `name` is not negative, plus a number.
typedef struct {
  int name;
  uint64_t number;
} operand;

// The first names are these special registers, and then come the parameters.
enum { THREAD, BLOCK_SIZE, BLOCK, FIRST_PARAMETER };

struct CUmod_st {
  CUcontext context;
  unsigned long long context_id;
  char *text, *entry;
  const char *names[MOST_NAMES];
  int name_count, parameters, length;
  // Where each label leads.
  int targets[MOST_NAMES];
  struct {
    int opcode, guard;
    operand operands[MOST_OPERANDS];
  } program[MOST_INSTRUCTIONS];
};

static int name(CUmodule module, const char *text) {
  for (int known = 0; known < module->name_count; known++) {
    if (strcmp(module->names[known], text) == 0) return known;
  }
  if (module->name_count == MOST_NAMES) abort();
  module->names[module->name_count] = text;
  return module->name_count++;
}

static bool parse_statement(CUmodule module, char *statement) {
  char *rest, *word = strtok_r(statement, " \n", &rest);
  for (; word && word[strlen(word) - 1] == ':'; word = strtok_r(NULL, " \n", &rest)) {
    word[strlen(word) - 1] = '\0';
    module->targets[name(module, word)] = module->length;
  }
  if (!word || strcmp(word, ".reg") == 0 || strcmp(word, "}") == 0) return true;
  if (module->length == MOST_INSTRUCTIONS) abort();
  __typeof__(*module->program) *next = &module->program[module->length++];
  next->guard = *word == '@' ? name(module, word + 1) : -1;
  if (*word == '@') word = strtok_r(NULL, " \n", &rest);
  while (next->opcode < OPCODE_COUNT && strcmp(opcodes[next->opcode], word) != 0) next->opcode++;
  for (int at = 0; at < MOST_OPERANDS; at++) {
    next->operands[at].name = -1;
    if (!(word = strtok_r(NULL, " \n,[]{}", &rest))) continue;
    char *number = *word >= '0' && *word <= '9' ? word : strchr(word, '+');
    if (number) next->operands[at].number = strtoull(number, NULL, 0);
    if (number && number != word) *number = '\0';
    if (number != word) next->operands[at].name = name(module, word);
  }
  return next->opcode < OPCODE_COUNT;
}

static bool parse(CUmodule module) {
  for (char *comment; (comment = strstr(module->text, "//"));) memset(comment, ' ', strcspn(comment, "\n"));
  char *rest, *signature = strstr(module->text, ".entry"), *body = strchr(module->text, '{');
  if (!signature || !body) return false;
  *body++ = '\0';
  name(module, "%tid.x"), name(module, "%ntid.x"), name(module, "%ctaid.x");
  module->entry = strtok_r(signature + strlen(".entry"), " (", &rest);
  for (char *word; (word = strtok_r(NULL, " \n,()", &rest));) {
    if (*word != '.') module->parameters = name(module, word) - FIRST_PARAMETER + 1;
  }
  for (char *statement = strtok_r(body, ";", &rest); statement; statement = strtok_r(NULL, ";", &rest)) {
    if (!parse_statement(module, statement)) return false;
  }
  return true;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  CALL();
  TRY(need_context());
  // Never freed, so that a late use can be seen.
  CUmodule made = *module = calloc(1, sizeof **module);
  made->context = current_context();
  made->context_id = made->context->id;
  made->text = strdup(image);
  if (!parse(made)) return CUDA_ERROR_INVALID_PTX;
  ++*counter("modules");
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  CALL();
  TRY(need_alive(module->context, module->context_id));
  module->context_id = 0;
  --*counter("modules");
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *wanted) {
  CALL();
  *function = (CUfunction)module;
  return strcmp(module->entry, wanted) == 0 ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult prepare_launch(launch *made, CUfunction function, void **arguments) {
  CUmodule module = made->module = (CUmodule)function;
  TRY(need_alive(module->context, module->context_id));
  if (module->context != current_context()) return violation(CUDA_ERROR_INVALID_HANDLE, "a kernel of another context");
  if (module->parameters > MOST_PARAMETERS) abort();
  for (int at = 0; at < module->parameters; at++) memcpy(&made->arguments[at], arguments[at], sizeof(uint64_t));
  return CUDA_SUCCESS;
}

static CUresult run_thread(const launch *launch, unsigned block, unsigned thread) {
  CUmodule module = launch->module;
  // A register starts with anything.
  uint64_t values[MOST_NAMES];
  memset(values, 0x5b, sizeof values);
  values[THREAD] = thread, values[BLOCK_SIZE] = launch->threads, values[BLOCK] = block;
  memcpy(&values[FIRST_PARAMETER], launch->arguments, (size_t)module->parameters * sizeof *values);
  for (int at = 0, steps = 0; at < module->length; steps++) {
    if (steps == MOST_STEPS) return violation(CUDA_ERROR_LAUNCH_TIMEOUT, "a kernel that does not end");
    const __typeof__(*module->program) *now = &module->program[at++];
    if (now->guard >= 0 && !values[now->guard]) continue;
    uint64_t in[MOST_OPERANDS], *bytes, result = 0;
    for (int index = 0; index < MOST_OPERANDS; index++) {
      const operand *own = &now->operands[index];
      in[index] = own->number + (own->name < 0 ? 0 : values[own->name]);
    }
    switch (now->opcode) {
      case PARAM: case MOV64: result = in[1]; break;
      case MOV32: case WIDEN: result = (uint32_t)in[1]; break;
      case MAD32: result = (uint32_t)(in[1] * in[2] + in[3]); break;
      case MAD64: result = in[1] * in[2] + in[3]; break;
      case SHR32: result = (uint32_t)in[1] >> in[2]; break;
      case AND32: result = (uint32_t)(in[1] & in[2]); break;
      case MULWIDE: result = (uint64_t)(uint32_t)in[1] * (uint32_t)in[2]; break;
      case ADD64: result = in[1] + in[2]; break;
      case AT_LEAST: result = in[1] >= in[2]; break;
      case LOAD:
        TRY(kernel_bytes(module->context, in[1], 8, (void **)&bytes));
        result = bytes[0];
        break;
      case LOAD2:
        TRY(kernel_bytes(module->context, in[2], 16, (void **)&bytes));
        result = bytes[0], values[now->operands[1].name] = bytes[1];
        break;
      case STORE2:
        TRY(kernel_bytes(module->context, in[0], 16, (void **)&bytes));
        bytes[0] = in[1], bytes[1] = in[2];
        continue;
      case BRANCH: at = module->targets[now->operands[0].name]; continue;
      case RETURN: return CUDA_SUCCESS;
      default: return CUDA_ERROR_LAUNCH_FAILED;
    }
    values[now->operands[0].name] = result;
  }
  return CUDA_SUCCESS;
}

CUresult run_launch(const launch *launch) {
  TRY(need_alive(launch->module->context, launch->module->context_id));
  for (unsigned block = launch->blocks; block-- > 0;) {
    for (unsigned thread = launch->threads; thread-- > 0;) TRY(run_thread(launch, block, thread));
  }
  return CUDA_SUCCESS;
}
