name: Bug report
description: A wrong result, an error, a hang, or a step that is slower or larger than under nn.DataParallel.
body:
  - type: textarea
    id: what
    attributes:
      label: What happened, and what did you expect?
      description: Include the whole error, if there is one. Say whether the model works unwrapped on one GPU.
    validations:
      required: true
  - type: textarea
    id: doctor
    attributes:
      label: The output of `dpfast doctor`
      description: Run it where the fault occurs. It shows the versions, the GPUs, their links and the kernels.
      render: text
    validations:
      required: true
  - type: textarea
    id: script
    attributes:
      label: A small script that shows it
      render: python
  - type: textarea
    id: report
    attributes:
      label: What dpfast says of the run
      description: >-
        For a wrong result, paste the output of `dpfast check` or `dpfast.check`. For speed or memory, paste
        `print(model.report())`. The logger `dpfast`, at level DEBUG, adds a line for each call.
      render: text
