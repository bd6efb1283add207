/* What Python sees of host.c. */
#include "tffs_plugin.h"

/* Zeroed memory is an OK status, and an OK status owns no memory. */
struct TF_Status {
  TF_Code code;
  char *message;
};

void Tf_SetStatus(TF_Status *status, TF_Code code, const char *message);
const char *Tf_Message(const TF_Status *status);
