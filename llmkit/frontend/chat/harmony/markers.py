"""The special tokens of the harmony format."""

START, END, MESSAGE = "<|start|>", "<|end|>", "<|message|>"
CHANNEL, CONSTRAIN = "<|channel|>", "<|constrain|>"
CALL, RETURN = "<|call|>", "<|return|>"

STOPS = (CALL, RETURN)  # these end the reply, whereas END ends only one of its messages
STRUCTURE = (START, END, MESSAGE, CHANNEL, CONSTRAIN)
MARKERS = (*STRUCTURE, *STOPS)

ROLE = "assistant"
NEXT_MESSAGE = f"{END}{START}{ROLE}"
ANALYSIS_HEADER = f"{CHANNEL}analysis{MESSAGE}"
FINAL_HEADER = f"{CHANNEL}final{MESSAGE}"
