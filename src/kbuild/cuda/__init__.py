"""What is true of CUDA: releases, targets, PTX syntax and the measured tables."""
