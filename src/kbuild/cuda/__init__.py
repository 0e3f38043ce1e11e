"""Holds the facts about CUDA: releases, targets, PTX syntax and the measured tables."""
